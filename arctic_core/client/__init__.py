"""The client: it checks each op's input, puts the ops in order and hands them to a transport."""
