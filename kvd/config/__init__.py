"""The daemon's settings, and the errors that stop a command.

- `settings` has the `Settings` that the daemon reads, and loads them. Start there.
- `options` lists every setting with its parser, default and help text.
- `sources` finds a setting's value among the flags, the environment and the config file.
- `parsers` and `units` turn text into values.
"""
