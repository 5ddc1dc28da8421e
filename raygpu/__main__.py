from raygpu.cli import main

main()
