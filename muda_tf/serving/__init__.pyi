from .export import export_model as export_model
from .versions import roll_back as roll_back
