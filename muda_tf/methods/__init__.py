"""Adaptation methods, one per module. Every `Method` exported here can be named in a config."""

from muda_tf.methods.adda import ADDA as ADDA
from muda_tf.methods.base import Method as Method
from muda_tf.methods.cada import CADA as CADA
from muda_tf.methods.dan import DAN as DAN
from muda_tf.methods.dann import DANN as DANN
from muda_tf.methods.gpda import GPDA as GPDA
from muda_tf.methods.jan import JAN as JAN
from muda_tf.methods.mada import MADA as MADA
from muda_tf.methods.mcc import MCC as MCC
from muda_tf.methods.mcd import MCD as MCD
from muda_tf.methods.muda import MUDA as MUDA
from muda_tf.methods.source_free import SourceFreeMUDA as SourceFreeMUDA
from muda_tf.methods.source_only import SourceOnly as SourceOnly
