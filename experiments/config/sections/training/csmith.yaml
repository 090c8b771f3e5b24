tasks: [csmith/train]
validation: {tasks: [csmith/validation]}
