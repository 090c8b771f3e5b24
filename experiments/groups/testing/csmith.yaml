tasks: [csmith/test]
