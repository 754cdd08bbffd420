from .building import Config as Config
from .building import Trial as Trial
from .building import assemble as assemble
from .building import build as build
from .building import load as load
from .building import shipped as shipped
