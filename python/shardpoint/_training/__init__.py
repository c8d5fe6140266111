"""What the classes for training frameworks share.

| file | what it does |
|---|---|
| `seams` | It checks that a framework has the methods and the settings that a class relies on. |
| `directories` | It syncs and removes folders, so that a crash never leaves half of one. |
| `job_store` | It lets processes tell each other something without a collective. |
| `per_host` | It opens a run on each host's disk, and keeps a framework's files in its steps. |
| `agreed_steps` | It gives all processes one list of such a run's steps. |
| `random_state` | It reads and sets a process's random generators. |
| `state_dicts` | It saves and fills a dict by the rules of PyTorch's distributed checkpoint. |
"""
