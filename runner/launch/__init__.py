"""Check, lock and start a run, a finetune or a fork."""
