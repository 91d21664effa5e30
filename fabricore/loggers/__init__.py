"""Loggers for `Fabric(loggers=...)`."""

from fabricore.loggers.base import Logger
from fabricore.loggers.csv import CSVLogger
from fabricore.loggers.tensorboard import TensorBoardLogger

__all__ = ["CSVLogger", "Logger", "TensorBoardLogger"]
