"""Loggers for `Fabric(loggers=...)`."""

from fabricore.loggers.base import Logger
from fabricore.loggers.csv import CSVLogger
from fabricore.loggers.tensorboard import TensorBoardLogger
from fabricore.loggers.wandb import WandbLogger

__all__ = ["CSVLogger", "Logger", "TensorBoardLogger", "WandbLogger"]
