"""`python train.py ...` is the same program as `heatbox ...`."""

from heatbox_cli.main import main

if __name__ == "__main__":
    main()
