tasks: [llvm-stress/test]
