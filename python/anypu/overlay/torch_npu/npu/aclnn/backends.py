from .._flags import conv

version = conv.version
