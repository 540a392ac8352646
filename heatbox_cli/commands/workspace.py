"""`heatbox workspace`."""

from argparse import ArgumentParser

from heatbox.errors import HeatboxError


def workspace(arguments: list[str]) -> None:
    parser = ArgumentParser("heatbox workspace", description="Save a preconfigured W&B workspace.")
    parser.add_argument("--entity", required=True, help="your W&B user or team")
    parser.add_argument("--project", default="heatbox")
    parser.add_argument("--name", default="heatbox", help="the saved view's name")
    options = parser.parse_args(arguments)

    import wandb

    from heatbox_cli.tracking.workspace import build_workspace

    try:
        if not wandb.login(prompt=False, verify=False):
            raise HeatboxError("a workspace is stored on the W&B server: run `wandb login` first")
        view = build_workspace(options.entity, options.project, options.name)
        print(view.save().url)  # type: ignore[no-untyped-call]
    except (wandb.Error, ValueError) as error:
        raise HeatboxError(f"W&B: {error}") from error
