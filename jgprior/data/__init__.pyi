from .cells import Layout as Layout
from .dataset import Dataset as Dataset
from .encoding import Encoding as Encoding
from .named import load as load
from .tables import read_table as read_table
