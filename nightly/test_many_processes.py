"""regression/test_appo_with_several_learners.py at the size that was reported."""

from regression.test_appo_with_several_learners import train_and_compare


def test_appo_pong_with_4_learners_and_8_actors(smoke, tmp_path):
    train_and_compare(learners=1 if smoke else 4, tmp_path=tmp_path)
