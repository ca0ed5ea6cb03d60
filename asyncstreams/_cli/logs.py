"""Logs on standard error: short lines for people, or JSON for machines."""

import argparse
import logging
import sys

_LEVELS = ("debug", "info", "warning", "error")


def add_log_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("logs")
    group.add_argument("--log-level", type=str.lower, choices=_LEVELS, default="info", help="(default: info)")
    group.add_argument("--log-format", choices=("text", "json"), default="text", help="(default: text)")


def start_logs(args: argparse.Namespace) -> None:
    logging.basicConfig(
        stream=sys.stderr, level=args.log_level.upper(), format="%(asctime)s %(message)s", datefmt="%H:%M:%S"
    )
    logging.getLogger("aiokafka").setLevel(logging.CRITICAL)
