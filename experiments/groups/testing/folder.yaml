tasks: [folder/test]
