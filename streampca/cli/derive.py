"""The commands that derive a model, or its patterns, from a saved one."""

import click

COMMANDS: list[click.Command] = []
