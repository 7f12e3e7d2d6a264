from opdock.errors import OpdockError, SchemaError  # noqa: F401
from opdock.runtime.xla import compiled, without_xla, xla_allowed  # noqa: F401
