from opdock.errors import OpdockError, SchemaError  # noqa: F401
