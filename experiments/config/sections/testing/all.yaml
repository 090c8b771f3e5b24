tasks: ["*/test"]
