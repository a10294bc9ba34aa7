# The notification benchmark on two CPU cores.
task:
  rule: online-sdft  # the bench compares all rules, whichever is named here
  prompt: Route each notification.
  actions:
    INTERRUPT: show it now
    LATER: put it in the digest
    ARCHIVE: hide it
  prefill: It needs attention in
  codes: [minutes, hours, months]
  hindsight: >-
    You are told what became of one notification. Say how to route a similar one in the future.
    An opened digest leaves both INTERRUPT and LATER possible, and silence supports no route.
cases:
  probe: INTERRUPT
reinforce:
  rewards: {opened at once: 5, opened late: -1, deleted: -5, digest opened: 0, digest deleted: -5}
online-sdft:
  epsilon: 0.02
  probe: INTERRUPT
  settle_after: 160
