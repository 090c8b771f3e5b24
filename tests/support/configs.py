"""Makes configurations as the commands do."""

from rollcast.experiments.config.files import expand_files
from rollcast.experiments.config.resolve import resolve


def make_config(settings, served=None):
    return resolve(expand_files(settings), served=served)
