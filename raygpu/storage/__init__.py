"""Places on disks, volumes and buckets; writes that survive a crash; locks."""
