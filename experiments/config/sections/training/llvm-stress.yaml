tasks: [llvm-stress/train]
validation: {tasks: [llvm-stress/validation]}
