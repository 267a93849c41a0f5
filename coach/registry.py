"""The built-in algorithms. An entry gives one its command, its flags, `coach.train`, a dry run and a report.

Classes are only named here, so that `coach --help` imports none of them.
"""

ALGORITHMS = {
    "sft": ("coach.algorithms.sft:SFT", "fine-tune a model on texts or conversations"),
    "rm": ("coach.algorithms.reward:RewardModeling", "train a reward model on pairs"),
    "dpo": ("coach.algorithms.dpo:DPO", "train a policy on pairs with DPO, ORPO or SimPO"),
    "kto": ("coach.algorithms.kto:KTO", "train a policy with KTO on completions that are labelled good or bad"),
    "ppo": ("coach.algorithms.ppo:PPO", "train a policy with PPO against a reward"),
    "grpo": ("coach.algorithms.grpo:GRPO", "train a policy with GRPO against a reward, or in an environment"),
    "trpa": ("coach.algorithms.trpa:TRPA", "train a policy with TRPA on the levels of its responses"),
    "online_dpo": ("coach.algorithms.online_dpo:OnlineDPO", "train a policy with DPO on pairs of its own responses"),
    "rejection_sampling": (
        "coach.algorithms.rejection_sampling:RejectionSampling",
        "fine-tune a policy on the best of its responses to each prompt",
    ),
    "distill": ("coach.algorithms.distill:Distill", "train a student on a teacher's distribution of each next token"),
}
"""By command: the class, and a summary."""
