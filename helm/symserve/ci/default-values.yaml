image:
  repository: symserve
