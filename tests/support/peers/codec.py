"""For each frame in a folder: each peer decodes it and its chunks, then encodes and chunks it again."""

import json
import sys
from pathlib import Path

from cortex_training import wire as sdk

from arctic_platform import wire as arctic

files = sorted(Path(sys.argv[1]).glob("*.frame"))
for file in files:
    frame = file.read_bytes()
    chunks = [chunk.read_bytes() for chunk in sorted(file.parent.glob(f"{file.stem}.chunk*"))]
    for name, wire in (("arctic", arctic), ("sdk", sdk)):
        assert wire.decode_byte_chunks(chunks, kind="request") == frame
        again = wire.dumps(wire.loads(frame))
        file.with_suffix(f".{name}").write_bytes(again)
        for index, chunk in enumerate(wire.encode_byte_chunks(again, kind="result", max_bytes=8400)):
            file.with_suffix(f".{name}-chunk{index}").write_bytes(chunk)
print(json.dumps(len(files)))
