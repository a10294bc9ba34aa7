task:
  actions:  # nothing says what each desk does, so that must be learned
    north: the north desk
    south: the south desk
    west: the west desk
