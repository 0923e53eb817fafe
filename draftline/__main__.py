"""The installed command."""

import sys

from . import CODE_ROOT


def main() -> int:
    sys.path.insert(0, str(CODE_ROOT))
    from pipelines import cli

    return cli.main()


if __name__ == "__main__":
    raise SystemExit(main())
