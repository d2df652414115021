"""Where bytes come from and go to: mapped files, memory, streams and remote stores."""

from fbmodel.storage.input import InputFile, Source
from fbmodel.storage.mapping import Bytes
from fbmodel.storage.opening import open_input
from fbmodel.storage.output import OutputFile, Target, Written

__all__ = ["Bytes", "InputFile", "OutputFile", "Source", "Target", "Written", "open_input"]
