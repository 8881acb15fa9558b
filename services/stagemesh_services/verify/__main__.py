"""The process that `stagemesh verify` starts, since the command itself imports no model code."""

from __future__ import annotations

import gc
import os
import sys
import traceback

from stagemesh.errors import MeshError
from stagemesh.pipeline.errors import PipelineError
from stagemesh.process.children import Parent
from stagemesh.wire import codec
from stagemesh_services.verify.session import verify


def main() -> None:
    gc.set_threshold(100_000)  # Or a third of the imports' time would go to the collector.
    parent = Parent()
    request = parent.settings["request"]
    request["inputs"] = [codec.load(bytes.fromhex(c)) for c in request["inputs"]]
    for stage, name, data in request.pop("files"):
        request["params"][stage][name] = bytes.fromhex(data)
    try:
        parent.tell(stages=verify(parent.pipeline, **request))
    except MeshError as error:
        parent.tell(error=error.message, code=error.code.name, stage=error.stage)
    except PipelineError as error:
        parent.tell(error=str(error))
    except Exception as error:
        traceback.print_exc()
        message = f"the reference raised {type(error).__name__}: {error}"
        parent.tell(error=message, code="INTERNAL", stage="")
    sys.stdout.flush()
    os._exit(0)  # A normal exit would wait for any thread that a stage left running.


if __name__ == "__main__":
    main()
