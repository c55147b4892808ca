"""For `torchrun -m dien_cli train ...`."""

from dien_cli.main import main

if __name__ == "__main__":
    main()
