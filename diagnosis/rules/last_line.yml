# Rules for the last line of a log without an exit status, if no other rule matches it. These words
# are too common to indicate an outcome elsewhere in a log.

- role: plain
  ends-log: true
  pattern: '(?i)^(?:[+#$]|\[?[wi]\d{3,8} |-- |echo |checking )|warn|\b(?:info|debug|note|optional)\b|skip|ignor|expected|fall(?:ing|s)? ?back|instead|continuing|disabl|retr[yi]|\b(?:0|no|none|nothing|without) (?:\w+ )?(?:fail|error)|fail\w* *[:=] *0\b'
- role: unexplained-failure
  ends-log: true
  pattern: "(?i)(?:^|[ :])(?:failed|cannot|can't|could not|couldn't|unable to|not found|no such|denied|aborting|aborted|giving up|exiting due to|errors? occurr?ed|timed out)(?:$|[ :,!]|\\.(?:$|[ .]))|exit(?:ed|s|ing)? (?:with )?(?:return |exit )?(?:code|status)[ :=]+-?[1-9]|\\b[1-9]\\d* errors?\\b"
- role: tool-passed
  ends-log: true
  pattern: '(?i)\b(?:succe\w+|pass(?:ed)?|ok|done|complete|completed|finished|saved|wrote|written)\b'
