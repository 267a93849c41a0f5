"""`coach export`."""

from dataclasses import asdict

from coach.cli.terminal import note
from coach.config.commands.files import ExportCommand
from coach.strategies import NaiveStrategy
from coach.trainers import export_model


def run(settings: ExportCommand) -> None:
    """Write the model. Under torchrun, rank 0 does."""

    def write() -> None:
        options = asdict(settings)
        source = export_model(options.pop("pretrain"), **options)
        note(f"The model of {source.name} is in {settings.output}")

    NaiveStrategy().world.once(write)
