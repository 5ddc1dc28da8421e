"""Every use of a private Ray API. tests/test_ray_internals.py fails when one of them moves."""
