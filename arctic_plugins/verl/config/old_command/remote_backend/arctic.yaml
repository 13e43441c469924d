# @package _global_
defaults:
  - /arctic_block@remote_backend
  - /arctic_hooks@_global_
  - /arctic_defaults@_global_
