"""torchrun, made to end its ranks when the process that started it dies."""

import signal

from .process import die_with_parent

if __name__ == "__main__":
    die_with_parent(signal.SIGTERM)
    from torch.distributed.run import main  # pyright: ignore[reportUnknownVariableType]

    main()
