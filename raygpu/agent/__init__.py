"""The process on a cluster's head that runs calls, whether or not their callers are connected."""
