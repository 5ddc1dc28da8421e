"""MLflow. Only the tracker process imports it, and no tracking failure stops a run."""
