"""`report.html`: one file that works offline."""

from pipeline.report.run_report import write_report

__all__ = ["write_report"]
