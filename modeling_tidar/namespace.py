"""The name under which this copy of the code registers its operators and its attention functions."""

import zlib

# Registries serve the whole process, which may also hold copies of this code that came with checkpoints.
NAMESPACE = f"tidar_{zlib.crc32(__name__.encode()):08x}"
