"""One rank of a job, or the process that launches its ranks."""

import gc
import os
import pickle
import sys
from pathlib import Path


def main(folder):
    from lightning.fabric.utilities.rank_zero import rank_zero_only

    rank_zero_only.rank = int(os.environ.get("RANK", os.environ.get("LOCAL_RANK", 0)))
    function, arguments = pickle.loads((Path(folder) / "job.pickle").read_bytes())
    function(**arguments)


if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])
    gc.disable()  # a third of the time of importing Lightning goes into collections
    import lightning  # noqa: F401

    gc.freeze()
    gc.enable()
    main(sys.argv[1])
