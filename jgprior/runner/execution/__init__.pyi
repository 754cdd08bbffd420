from .worker import execute as execute
