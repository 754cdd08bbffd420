from .trial import Analysis as Analysis
from .trial import Sizes as Sizes
from .trial import TwoArmTrial as TwoArmTrial
