tasks: [folder/train]
validation: {tasks: [folder/validation]}
