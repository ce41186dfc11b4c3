from . import grad_cam as grad_cam
