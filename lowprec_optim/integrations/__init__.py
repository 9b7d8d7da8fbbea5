"""What the library knows of other frameworks. Importing this imports none of them."""

from .. import extensions
from . import accelerate, deepspeed

extensions.before_step += accelerate.adopt_wrappers_limit, deepspeed.check_step
extensions.defaults_checks[accelerate.REPLACING_MODULE] = accelerate.check_replacement
# ZeRO keeps views of whatever it finds in the state, which would hold decoded copies for good.
extensions.stored_key_readers.append("deepspeed.")
