"""`coach export` and `coach report`."""

from dataclasses import asdict

from coach.cli.settings import ExportCommand, ReportCommand
from coach.cli.terminal import note
from coach.runs import write_report


def export(settings: ExportCommand) -> None:
    """Write the model. Under torchrun, rank 0 does."""
    from coach.strategies import NaiveStrategy  # a report should not wait for torch
    from coach.trainers import export_model

    def write() -> None:
        options = asdict(settings)
        source = export_model(options.pop("pretrain"), **options)
        note(f"The model of {source.name} is in {settings.output}")

    NaiveStrategy().world.once(write)


def report(settings: ReportCommand) -> None:
    """Write the page."""
    note(f"The report is in {write_report(settings.runs, settings.output)}")
