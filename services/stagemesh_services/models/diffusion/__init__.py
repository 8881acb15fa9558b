"""Pictures and clips from diffusers' pipelines, as three stages or as one."""

from huggingface_hub import constants

# diffusers copies this when it is imported. The variable of that name may have been read already.
constants.HF_HUB_DISABLE_TELEMETRY = True
