from cutlass_conv.cli import main

if __name__ == "__main__":
    main()
