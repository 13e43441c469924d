defaults:
  - /arctic_block@_here_
  - _self_

custom_backend_module: arctic_plugins.verl.trainer
