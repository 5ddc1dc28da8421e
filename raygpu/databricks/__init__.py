"""A Databricks workspace, through its SDK. The SDK takes seconds to load, so only a call does."""

from raygpu.errors import DataError


class WarehouseUnavailable(DataError):
    """A SQL warehouse gave no result, so the table may be looked for elsewhere."""
