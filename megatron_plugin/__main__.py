from megatron_plugin.cli import main

main()
